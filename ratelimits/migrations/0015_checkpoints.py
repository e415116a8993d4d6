from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0014_refunds"),
    ]

    operations = [
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.BigIntegerField(editable=False, unique=True)),
                ("counter", models.TextField()),
                ("restored_at", models.BigIntegerField(db_index=True)),
                ("matched_ledger", models.BooleanField()),
                ("read_at", models.BigIntegerField()),
                ("lead", models.BigIntegerField()),
                ("in_doubt", models.BooleanField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="run",
            name="servers",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="run",
            name="unrepaired_at",
            field=models.FloatField(db_default=0),
        ),
        migrations.AlterField(
            model_name="quota",
            name="repair",
            field=models.PositiveSmallIntegerField(
                choices=[(0, "None"), (1, "Raise"), (2, "Adding"), (3, "Rebuild")],
                db_default=0,
                db_index=True,
            ),
        ),
    ]
