"""A CloudFormation template as text, within CloudFormation's limits."""

import json
from collections.abc import Iterable
from typing import Any

from ratelimits.edge.target import Json, Output

_MOST_INLINE, _MOST = 51_200, 1_000_000  # bytes


def resource(kind: str, **properties: Any) -> Json:
    return {"Type": f"AWS::{kind}", "Properties": properties}


def template(target: str, notes: Iterable[str], **sections: Json) -> Output:
    description = f"Written by 'manage.py ratelimits_edge {target}'."
    head = {"AWSTemplateFormatVersion": "2010-09-09", "Description": description}
    text = json.dumps(head | sections, indent=1)
    if len(text) > _MOST:
        raise ValueError(
            f"The template would take {len(text):,} bytes, and CloudFormation takes {_MOST:,}. "
            "Shorten the rules' lists of networks."
        )
    notes = list(notes)
    if len(text) > _MOST_INLINE:
        notes.append(f"The template is over {_MOST_INLINE:,} bytes: deploy it with --s3-bucket.")
    return Output(text, notes)
