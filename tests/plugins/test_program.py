from dataclasses import dataclass

from trtq_plugins.program import Kernel

FIELDS = ("products.add_parts", {"parts": "*float32", "count": "int32"}, {"PARTS": 2}, 4)


def test_a_later_field_leaves_the_names_of_stored_kernels_alone():
    @dataclass(frozen=True)
    class Later(Kernel):
        stages: int = 3

    assert Later(*FIELDS).name == Kernel(*FIELDS).name
    assert Later(*FIELDS, stages=2).name != Kernel(*FIELDS).name
