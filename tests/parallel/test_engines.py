"""Every engine on two ranks against one process."""

import json

import pytest

from tests.parallel.ranks import ENGINES, Run, assert_same_run, json_lines

TUNINGS = {
    "lora": {},
    "lora_and_vision": {"projector_tuning": "full", "vision_tuning": "lora"},
    "full": {f"{part}_tuning": "full" for part in ("language", "projector", "vision")},
}


def cases(all_cases, usual):
    return [pytest.param(*case, marks=() if usual(*case) else pytest.mark.exhaustive) for case in all_cases]


def held(folder, rank=0):
    return json.loads(folder.with_name(f"held-{rank}").read_text())


@pytest.mark.parametrize(("engine", "tuning"), [(engine, tuning) for engine in ENGINES for tuning in TUNINGS])
def test_two_ranks_train_and_score_as_one_process(tmp_path, settings, alone, data, engine, tuning):
    changes = TUNINGS[tuning] | {"eval_data_path": data.with_name("held-out.json"), "ema_decay": 0.5}
    probes = {"count_state": [tmp_path / "held"]}
    run = Run(tmp_path / "run", 2, settings(2, parallel=engine, **changes), probes)
    assert_same_run(run.succeeded(), alone(**changes))
    assert run.logs[1].read_text() == ""
    assert 0 in json_lines(run.folder / "metrics.jsonl")[2]["rank_tokens"]

    whole = held(alone(**changes))
    for rank in range(2):
        counts = held(run.folder, rank)
        assert counts["recomputed"] == whole["recomputed"] > 0
        assert counts["moments"] / whole["moments"] == pytest.approx(1 if engine == "ddp" else 0.5, abs=0.01)
        share = 0.5 if engine in ("fsdp", "zero3") else 1
        assert counts["language_blocks"] / whole["language_blocks"] == pytest.approx(share, abs=0.01)
