"""Keeps credentials out of what calibmon prints and stores."""

import os
import re

_SECRET_VARIABLES = re.compile(
    r"(MLFLOW|AWS|AZURE|DATABRICKS|CALIBMON|PG).*(PASSWORD|TOKEN|SECRET|KEY|WEBHOOK)"
)
_SHORTEST_SECRET = 6


def without_credentials(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"(?i)\b(password|token|sig|signature|credential)=[^&\s'\"]+", r"\1=***", text)
    for name, value in os.environ.items():
        if _SECRET_VARIABLES.match(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return text
