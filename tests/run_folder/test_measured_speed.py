from dataclasses import replace

from clanker.run_folder.measured_speed import (
    SPEED_FILE,
    Speed,
    describe_speed,
    read_speed,
    record_speed,
)

SPEED = Speed(
    3, 2.5, 1.6, True, "NVIDIA L4", "transformers", "transformers", 40.0, 8, 8, 1.5, (1.2, 1.9)
)


def test_a_speed_belongs_to_the_weights_that_were_timed(tmp_path):
    record_speed(tmp_path, "first", SPEED)
    record_speed(tmp_path, "second", replace(SPEED, drafts=5))
    assert read_speed(tmp_path, "first") == SPEED
    assert read_speed(tmp_path, "second").drafts == 5
    assert read_speed(tmp_path, "third") is None


def test_a_damaged_record_of_speed_is_replaced_by_the_next(tmp_path):
    for content in ("{", "[]", '{"first": {"drafts": "many"}}'):
        (tmp_path / SPEED_FILE).write_text(content)
        assert read_speed(tmp_path, "first") is None
        record_speed(tmp_path, "first", SPEED)
        assert read_speed(tmp_path, "first") == SPEED


def test_a_speed_within_the_noise_of_timing_is_called_no_gain():
    assert describe_speed(SPEED).startswith("Faster on NVIDIA L4: with 3 drafts a round")
    words = describe_speed(replace(SPEED, speedup=1.02, identical=False, identical_prompts=7))
    assert words.startswith("No gain on NVIDIA L4") and "the same for 7 of 8 prompts" in words
