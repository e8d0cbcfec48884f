"""Which teacher a row learns from."""

from collections.abc import Mapping
from dataclasses import dataclass

from abreast.errors import InputError


@dataclass(frozen=True)
class TeacherIds:
    """The names that rows give in their `teacher_id`. With none, there is one teacher for all rows."""

    names: tuple[str, ...] = ()

    def index(self, row: Mapping[str, object]) -> int:
        if not self.names:
            return 0
        if (name := row.get("teacher_id")) not in self.names:
            raise InputError(f"field 'teacher_id' is {name!r:.80}. Use one of {', '.join(map(repr, self.names))}.")
        return self.names.index(name)
