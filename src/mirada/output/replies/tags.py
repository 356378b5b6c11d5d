"""The markup of a call whose keys and values each stand in tags."""

from dataclasses import dataclass

CALL = "<tool_call>"
CALL_END = "</tool_call>"


@dataclass(frozen=True)
class Tags:
    """A tag that a dialect lacks is empty."""

    key: str
    key_end: str
    value_end: str
    value: str = ""
    function: str = ""
    name_end: str = ""
    function_end: str = ""
    padding: str = ""
    """Stands on each side of a value, and is no part of it."""
    writes_python: bool = False
    """Whether templates spell values as `True`, `False` and `None`."""

    def head(self, name: str) -> str:
        """From a call's opening to its first key."""
        return f"\n{self.function}{name}{self.name_end}\n" if self.function else f"{name}\n"

    @property
    def after_key(self) -> str:
        return f"{self.key_end}\n{self.value}"

    @property
    def after_value(self) -> str:
        return f"{self.padding}{self.value_end}\n"

    @property
    def tail(self) -> str:
        """From a call's last value to its end."""
        return f"{self.function_end}\n{CALL_END}".lstrip()


GLM_TAGS = Tags(key="<arg_key>", key_end="</arg_key>", value="<arg_value>", value_end="</arg_value>")
QWEN_TAGS = Tags(
    function="<function=",
    name_end=">",
    key="<parameter=",
    key_end=">",
    padding="\n",
    value_end="</parameter>",
    function_end="</function>",
    writes_python=True,
)
