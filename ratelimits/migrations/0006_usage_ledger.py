import hashlib
from itertools import islice
from typing import Any

from django.db import migrations, models


def finish_restoring(apps: Any, schema_editor: Any) -> None:
    """Each quota is restored, which tells Redis its period, so that another can take over from it.

    After a loss of Redis that was noticed and not yet made good, it is rebuilt.
    """
    using = schema_editor.connection.alias
    lost = apps.get_model("ratelimits", "Run").objects.using(using).filter(loss__gt=0).exists()
    apps.get_model("ratelimits", "Quota").objects.using(using).update(repair=2 if lost else 1)


def copy_accounts_usage(apps: Any, schema_editor: Any) -> None:
    """So that the open billing period is whole. An hour goes into its first quarter."""
    using = schema_editor.connection.alias
    Usage, MeterUsage = (apps.get_model("ratelimits", name) for name in ("Usage", "MeterUsage"))
    usage = Usage.objects.using(using).filter(span__in=(3600, 86400), subject__startswith="a")
    sums = usage.values_list("span", "start", "subject", "plan")
    sums = sums.annotate(models.Sum("allowed"), models.Sum("units")).order_by()

    def digest(*identity: object) -> int:
        hashed = hashlib.blake2b(ascii(identity).encode(), digest_size=8)
        return int.from_bytes(hashed.digest(), signed=True)

    rows = (
        MeterUsage(
            span=900 if span == 3600 else span,
            start=start,
            digest=digest(subject, plan, meter, "", 0),
            subject=subject,
            plan=plan,
            meter=meter,
            units=units,
        )
        for span, start, subject, plan, calls, cost in sums.iterator()
        for meter, units in (("requests", calls), ("cost", cost))
        if units
    )
    while some := list(islice(rows, 2000)):
        MeterUsage.objects.using(using).bulk_create(some)


class Migration(migrations.Migration):

    dependencies = [
        ('ratelimits', '0005_one_recipient_each'),
    ]

    operations = [
        migrations.CreateModel(
            name='MeterTotal',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('digest', models.BigIntegerField(editable=False, unique=True)),
                ('meter', models.CharField(max_length=40)),
                ('label', models.CharField(blank=True, max_length=100)),
                ('units', models.PositiveBigIntegerField(default=0)),
                ('seen_at', models.DateTimeField()),
            ],
            options={
                'default_permissions': (),
            },
        ),
        migrations.CreateModel(
            name='Receipt',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('key', models.CharField(max_length=32, unique=True)),
                ('at', models.DateTimeField(db_index=True)),
            ],
            options={
                'default_permissions': (),
            },
        ),
        migrations.CreateModel(
            name='SavedBatch',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('sender', models.CharField(max_length=32)),
                ('number', models.PositiveBigIntegerField()),
                ('body', models.BinaryField()),
            ],
            options={
                'default_permissions': (),
            },
        ),
        migrations.AddField(
            model_name='quota',
            name='owed',
            field=models.PositiveBigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name='quota',
            name='repair',
            field=models.PositiveSmallIntegerField(choices=[(0, 'None'), (1, 'Raise'), (2, 'Rebuild')], db_default=0, db_index=True),
        ),
        migrations.AddField(
            model_name='quota',
            name='reset_token',
            field=models.PositiveBigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name='quota',
            name='spent',
            field=models.TextField(blank=True, db_default=''),
        ),
        migrations.AddField(
            model_name='run',
            name='collected_at',
            field=models.FloatField(db_default=0),
        ),
        migrations.AddField(
            model_name='run',
            name='complete_until',
            field=models.PositiveBigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name='run',
            name='evicted',
            field=models.PositiveBigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name='run',
            name='evicted_at',
            field=models.FloatField(db_default=0),
        ),
        migrations.AddField(
            model_name='run',
            name='processes',
            field=models.PositiveIntegerField(db_default=1),
        ),
        migrations.AddField(
            model_name='sender',
            name='missing',
            field=models.TextField(blank=True, db_default=''),
        ),
        migrations.CreateModel(
            name='MeterUsage',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('span', models.PositiveIntegerField()),
                ('start', models.DateTimeField()),
                ('digest', models.BigIntegerField(editable=False)),
                ('subject', models.CharField(max_length=100)),
                ('plan', models.CharField(blank=True, max_length=50)),
                ('meter', models.CharField(max_length=40)),
                ('label', models.CharField(blank=True, max_length=100)),
                ('served_at', models.DateTimeField(null=True)),
                ('units', models.PositiveBigIntegerField(default=0)),
            ],
            options={
                'default_permissions': (),
                'indexes': [models.Index(fields=['subject', 'span', 'start'], name='ratelimits_meterusage_subject')],
                'constraints': [models.UniqueConstraint(fields=('span', 'start', 'digest'), name='ratelimits_meterusage_once')],
            },
        ),
        migrations.RunPython(finish_restoring, migrations.RunPython.noop),
        migrations.RemoveField(
            model_name='run',
            name='loss',
        ),
        migrations.RunPython(copy_accounts_usage, migrations.RunPython.noop),
    ]
