"""These fail if a new key has been left out of one of the places that list keys."""

from sphered.api import StageOptions
from sphered.model import spec


def test_a_driver_can_give_every_key_of_a_stage():
    not_options = {"command", "udf", "app", "with"}
    assert set(spec.Stage.__struct_encode_fields__) - not_options <= set(
        StageOptions.__annotations__
    )


def test_the_lists_of_keys_name_real_keys():
    listed = {
        *spec.KEYS_FOR_FIRST_STAGE,
        *spec.KEYS_FOR_ALL_STAGES,
        *spec.KEYS_FOR_DRIVERS_STAGES,
        *spec.KEYS_FOR_DRIVERS_INPUT,
        *spec.SIZE_KEYS,
    }
    assert listed <= set(spec.Stage.__struct_encode_fields__)
