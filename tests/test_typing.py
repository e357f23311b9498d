"""The types, as a user's checker sees them."""

import textwrap

from mypy import api


def test_types_are_inferred(tmp_path):
    program = """
        from typing import Any, assert_type
        from timeoutmap import Event, Gap, Joined, TimeOut, TimeoutMap

        assert_type(TimeoutMap[str](5), TimeoutMap[str, Any])
        with TimeoutMap[str, int](5) as m:
            assert_type(m.get("a"), int | None)
            assert_type(m.pop("a", "none"), int | str)
            assert_type(list(m.items()), list[tuple[str, int]])
            m.insert_or_update(1)  # type: ignore[arg-type]
            m.insert_or_update("a", "b")  # type: ignore[arg-type]

            @m.on_timeout
            def gone(event: TimeOut[str, int]) -> None: ...

            def hear(event: Event[str]) -> None: ...

            m.subscribe(hear)
            for event in m.events():
                match event:
                    case Joined(key, value):
                        assert_type((key, value), tuple[str, int])
                    case Gap():
                        pass
    """
    options = ["--strict", "--config-file=", f"--cache-dir={tmp_path}"]
    report, _, status = api.run([*options, "-c", textwrap.dedent(program)])
    assert status == 0, report
