def certify() -> None:
    raise NotImplementedError
