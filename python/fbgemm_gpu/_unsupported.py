"""Refuses what is not implemented, so that nothing is silently ignored."""


def require_defaults(**arguments: tuple[object, object]) -> None:
    """Each keyword gives an argument's value, and the only value that is implemented. `None` also means that one."""
    for name, (value, default) in arguments.items():
        if value is not None and (default is None or value != default):
            raise NotImplementedError(f"fbgemm-rs implements `{name}` only at its default, {default!r}, not {value!r}")
