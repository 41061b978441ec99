"""The tables of a study file as frozen models, with validation errors reworded for the file's author."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from trialfleet_core.errors import BadInput, suggestion

# pydantic's type errors, reworded with TOML's names for types.
_EXPECTED_TYPES = {
    **dict.fromkeys(["model_type", "dict_type"], "be a table"),
    **dict.fromkeys(["tuple_type", "list_type"], "be a list"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "be a whole number"),
    **dict.fromkeys(["float_type", "float_parsing", "decimal_type", "decimal_parsing"], "be a number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "be true or false"),
    "string_type": "be text in quotation marks",
}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
"""A list of strings, where a single string stands for a list of one."""


class Section(BaseModel):
    """One table of a study file. An unknown key is an error that suggests the near match."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            fields = {field.alias or name: field for name, field in cls.model_fields.items()}
            for key, value in data.items():
                if key not in fields:
                    raise ValueError(f'has no key "{key}"{suggestion(str(key), fields)}')
                annotation = fields[key].annotation
                kinds = get_args(annotation) or (annotation,)
                if isinstance(value, bool) and bool not in kinds and {int, float} & set(kinds):
                    raise ValueError(f"{key} must be a number, not {str(value).lower()}")
        return data

    @classmethod
    def parse(cls, data: Mapping[str, Any], *place: str) -> Self:
        """Validate the table found at `place`, such as "evaluator", or raise `BadInput`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise BadInput(_explain(error.errors()[0], place)) from None


def _explain(error: ErrorDetails, place: Sequence[str]) -> str:
    path = [*place, *(str(part) for part in error["loc"])]
    if error["type"] == "missing":
        return f'{_name(path[:-1])} needs the key "{path[-1]}"'
    if error["type"] == "value_error":
        return f"{_name(path)} {error['ctx']['error']}"
    if error["type"] == "too_long":
        count, limit = len(error["input"]), error["ctx"]["max_length"]
        return f"{_name(path)} has {count:,} entries, but the limit is {limit:,}"
    expected = error["msg"].partition("should ")[2].replace(" after validation", "")
    expected = expected or f"be something else: {error['msg']}"
    given = repr(error["input"])
    given = given if len(given) <= 80 else f"{given[:77]}..."
    return f"{_name(path)} is {given}, but should {_EXPECTED_TYPES.get(error['type'], expected)}"


def _name(path: Sequence[str]) -> str:
    return f"[{path[0]}] {'.'.join(path[1:])}".rstrip() if path else "the study"
