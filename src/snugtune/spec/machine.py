"""Where a job should run and within what limits, as the user asks for it."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from snugtune.spec.base import Spec
from snugtune.spec.errors import did_you_mean
from snugtune.spec.setup import Setup
from snugtune.spec.units import parse_size

OperatingSystem = Literal["linux", "windows", "wsl", "macos"]


class Machine(Spec):
    """Every field is a flag of the same name. Left empty, it is this machine with all that is free."""

    memory: str | None = None
    ram: str | None = None
    gpu: tuple[str, ...] = ()
    os: Literal["linux", "windows", "wsl"] | None = None
    engine: Literal["auto", "local", "ddp", "fsdp", "deepspeed"] = "auto"
    processes: Annotated[int, Field(ge=1, le=4096)] | None = None
    # Fields of `Setup` that the planner must leave as they are given.
    set: dict[str, Any] = {}

    @property
    def memory_bytes(self) -> list[int]:
        """One limit for each device that was given one."""
        return [parse_size(size) for size in self.memory.split(",")] if self.memory else []

    @property
    def ram_bytes(self) -> int | None:
        return parse_size(self.ram) if self.ram else None

    @field_validator("memory", "ram", mode="before")
    @classmethod
    def _check_sizes(cls, value: Any, info: Any) -> Any:
        if isinstance(value, str | int | float):
            for size in str(value).split(",") if info.field_name == "memory" else [str(value)]:
                parse_size(size)
        return value

    @field_validator("gpu", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("os", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower().replace("wsl2", "wsl") if isinstance(value, str) else value

    @field_validator("set")
    @classmethod
    def _check_pins(cls, pins: dict[str, Any]) -> dict[str, Any]:
        for key in pins.keys() - Setup.model_fields.keys():
            known = ", ".join(Setup.model_fields)
            raise ValueError(
                f"a setup has no {key}. {did_you_mean(key, Setup.model_fields)}Its keys are: {known}"
            )
        try:
            return Setup(**pins).model_dump(include=pins.keys())  # type: ignore[arg-type]
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{first['loc'][0]}: {first['msg']}") from None
