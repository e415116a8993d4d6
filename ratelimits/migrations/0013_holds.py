from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0012_past_windows"),
    ]

    operations = [
        migrations.CreateModel(
            name="Hold",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.BigIntegerField(editable=False, unique=True)),
                ("subject", models.CharField(db_index=True, max_length=100)),
                ("quota", models.TextField()),
                ("at", models.BigIntegerField()),
                ("units", models.BigIntegerField(default=0)),
                ("placed", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="run",
            name="lost_at",
            field=models.FloatField(db_default=0),
        ),
    ]
