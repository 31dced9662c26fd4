"""Parts of operation names."""


def base_name(name: str) -> str:
    """`add` for `torch.Tensor.add` and for `aten.add.Tensor`."""
    if name.startswith("torch."):
        return name.removesuffix(".__get__").rpartition(".")[2]
    return name.partition(".")[2].partition(".")[0]


def without_overload(name: str) -> str:
    """`aten.add` for `aten.add.Tensor` and for `aten::add.Tensor`."""
    if name.startswith("torch."):
        return name
    return ".".join(name.replace("::", ".").split(".")[:2])
