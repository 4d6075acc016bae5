"""The base of every settings and result type."""

from pydantic import BaseModel, ConfigDict


class Spec(BaseModel):
    """Frozen and validated, with unknown keys refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
