from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0017_claims"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="quota_methods",
            field=models.TextField(blank=True, db_default=""),
        ),
    ]
