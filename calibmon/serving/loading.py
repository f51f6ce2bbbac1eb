"""Loading a saved MLflow model whatever device it was saved on."""

from typing import Any

import mlflow.pyfunc
from mlflow.exceptions import MlflowException
from mlflow.models import Model


def load_pyfunc(folder: str, model_config: dict[str, Any] | None = None) -> Any:
    flavours = Model.load(folder).flavors
    own = flavours.get("python_function", {}).get("config") or {}
    config = {key: value for key, value in (model_config or {}).items() if key in own}

    def load(**more: str) -> Any:
        return mlflow.pyfunc.load_model(folder, True, model_config=config | more or None)

    if "pytorch" not in flavours:
        return load()
    # MLflow loads an exported network only onto the kind of device that it was exported on,
    # and takes CUDA wherever there is one. The flavour moves it afterwards.
    try:
        return load(device="cpu")
    except MlflowException as error:
        if "on 'cuda' device" not in str(error):
            raise
        return load(device="cuda")
