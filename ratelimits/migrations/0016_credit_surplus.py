from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0015_checkpoints"),
    ]

    operations = [
        migrations.AddField(
            model_name="checkpoint",
            name="begun_at",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="covered_at",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="quota",
            name="surplus",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="quota",
            name="surplus_at",
            field=models.BigIntegerField(db_default=0, db_index=True),
        ),
        migrations.AlterField(
            model_name="refund",
            name="units",
            field=models.BigIntegerField(),
        ),
    ]
