"""The base of every settings and result type."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_serializer


class Spec(BaseModel):
    """Frozen and validated, with unknown keys refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Sparse(Spec):
    """Its JSON has no key for a field that is None."""

    @model_serializer(mode="wrap")
    def _without_absent(self, serialize: Any) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value is not None}


class Shown(Spec):
    """A result that a notebook shows as HTML."""

    def _repr_html_(self) -> str:
        from snugtune.reports.notebook import result_html

        return result_html(self)
