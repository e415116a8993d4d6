from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0016_credit_surplus"),
    ]

    operations = [
        migrations.AddField(
            model_name="sender",
            name="comeback",
            field=models.BinaryField(null=True),
        ),
        migrations.AddField(
            model_name="sender",
            name="stalls",
            field=models.BooleanField(db_default=False),
        ),
        migrations.CreateModel(
            name="Claim",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("sender", models.CharField(max_length=32)),
                ("hold", models.BigIntegerField()),
                ("units", models.BigIntegerField(db_index=True)),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(fields=("sender", "hold"), name="ratelimits_one_claim")
                ],
            },
        ),
    ]
