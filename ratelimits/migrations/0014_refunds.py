from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0013_holds"),
    ]

    operations = [
        migrations.CreateModel(
            name="Refund",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("counter", models.TextField()),
                ("subject", models.TextField()),
                ("at", models.BigIntegerField()),
                ("units", models.PositiveBigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
