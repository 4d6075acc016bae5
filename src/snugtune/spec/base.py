"""The base of every settings and result type."""

from pydantic import BaseModel, ConfigDict


class Spec(BaseModel):
    """Frozen and validated, with unknown keys refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Shown(Spec):
    """A result that a notebook shows as HTML."""

    def _repr_html_(self) -> str:
        from snugtune.reports.notebook import result_html

        return result_html(self)
