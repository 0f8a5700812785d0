"""`tnl fit` recovers laws that the runs were made from, and its intervals hold the truth as often as they claim."""

import itertools
import json
from dataclasses import asdict

import numpy as np
import pytest
import yaml

from tnl.common.errors import ConfigError, RunError
from tnl.configs.load import compose
from tnl.eval.scaling import law
from tnl.eval.scaling.law import Law, fit_law
from tnl.scripts.fit import main
from tnl.training.planning.memory import meta_model

TRUTH = Law(E=1.7, A=400.0, alpha=0.34, B=410.0, beta=0.28)
SIZES = {"20m": 20_000_000, "50m": 52_000_000, "125m": 126_000_000}
GRID = np.array(list(itertools.product(SIZES.values(), (2**28, 2**29, 2**30))), float).T


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(law, "RESAMPLES", 60)


def write_run(folder, preset, parameters, tokens, loss, settings=None, **metrics):
    config = asdict(compose([f"model={preset}", "model.vocab_size=32768", "optimizer.lr=0.006"]))
    config["train"]["steps"] = tokens // 2048
    for key, value in (settings or {}).items():
        section, name = key.split(".")
        config[section][name] = value
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    line = {"step": tokens // 2048, "tokens": tokens, "seconds": 1.0, "val_loss": loss, "parameters": parameters}
    (folder / "metrics.jsonl").write_text(json.dumps(line | {"flops": 6.0 * parameters * tokens} | metrics) + "\n")
    return str(folder)


def write_ladder(folder, family, truth=TRUTH, settings=None):
    return [
        write_run(
            folder / f"model={family}_{size},{tokens}", f"{family}_{size}", N, tokens, truth.loss(N, tokens), settings
        )
        for size, N in SIZES.items()
        for tokens in (2**28, 2**29, 2**30)
    ]


def fit(out, *words):
    main([*words, f"out={out}"])
    return json.loads((out / "fit.json").read_text())["ladders"]


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    return write_ladder(tmp_path_factory.mktemp("ladder"), "tnl")


def test_exact_runs_give_their_law_and_its_prediction(ladder, tmp_path, capsys):
    [found] = fit(tmp_path, *ladder, "size=0.4b", "tokens=8B")
    assert [found["law"][name]["value"] for name in ("E", "alpha", "beta")] == pytest.approx(
        [1.7, 0.34, 0.28], rel=0.03
    )
    planned = found["prediction"]
    assert (
        planned["parameters"]
        == meta_model(compose(["model=tnl_0.4b", "model.vocab_size=32768"]).model).num_parameters()
    )
    assert planned["loss"]["value"] == pytest.approx(TRUTH.loss(planned["parameters"], 8e9), rel=0.002)
    assert planned["flops"] == pytest.approx(6 * planned["parameters"] * 8e9)
    assert "| The planned run |" in capsys.readouterr().out and (tmp_path / "fit.png").exists()


def test_the_cheapest_run_for_a_loss_is_the_one_that_a_search_finds():
    sizes = np.geomspace(1e8, 1e11, 100_000)
    tokens = (TRUTH.B / (2.6 - TRUTH.E - TRUTH.A / sizes**TRUTH.alpha)) ** (1 / TRUTH.beta)
    best = np.argmin(sizes * tokens)
    assert TRUTH.cheapest(2.6) == pytest.approx((sizes[best], tokens[best]), rel=1e-3)


def test_a_family_that_needs_half_the_tokens_needs_half_the_compute(ladder, tmp_path):
    better = write_ladder(tmp_path / "runs", "delta", TRUTH._replace(B=TRUTH.B / 2**TRUTH.beta))
    first, second = fit(tmp_path, *ladder, *better, "loss=[3.5,1]")
    assert (first["label"], second["label"]) == ("tnl", "delta")
    assert first["needed"][0]["flops"]["value"] == pytest.approx(6 * np.prod(TRUTH.cheapest(3.5)), rel=0.02)
    assert second["needed"][0]["of_first"]["value"] == pytest.approx(0.5, rel=0.02)
    assert second["needed"][1] is None and "| delta | never |" in (tmp_path / "fit.md").read_text()


def test_the_interval_holds_a_new_run_nine_times_in_ten(monkeypatch):
    monkeypatch.setattr(law, "EXPONENTS", law.EXPONENTS[::7])
    generator, inside = np.random.default_rng(1), 0
    for _ in range(100):
        found = fit_law(*GRID, TRUTH.loss(*GRID) * generator.normal(1, 0.003, 9))
        least, most = np.quantile(found.run_losses(2e8, 4e9), [0.05, 0.95])
        inside += least <= TRUTH.loss(2e8, 4e9) * generator.normal(1, 0.003) <= most
    assert 80 <= inside <= 97


def test_seeds_are_averaged_the_best_rate_is_kept_and_unfit_runs_are_named(ladder, tmp_path, caplog):
    scale, loss = ("tnl_20m", SIZES["20m"], 2**28), TRUTH.loss(SIZES["20m"], 2**28)
    others = [
        write_run(tmp_path / "seed", *scale, loss + 0.02, {"run.seed": 1}),
        write_run(tmp_path / "rate", *scale, loss + 0.3, {"optimizer.lr": 0.1}),
        write_run(tmp_path / "stopped", *scale, 1.0, {"train.steps": 10**6}),
        write_run(tmp_path / "tuned", *scale, 1.0, {"run.init_from": "export"}),
        write_run(tmp_path / "old", *scale, 1.0, flops=None),
    ]
    [found] = fit(tmp_path / "out", *ladder, *others)
    point = found["points"][0]
    assert (len(found["points"]), point["seeds"], point["lr"]) == (9, 2, 0.006)
    assert point["loss"] == pytest.approx(loss + 0.01)
    said = ("stopped has not finished", "tuned began with", "old is from a", "rate is left out")
    assert all(words in caplog.text for words in said)


def test_a_ladder_is_one_family_and_recipe_however_its_presets_and_paths_are_spelt(tmp_path, caplog):
    """Griffin's presets differ in `queries_per_key`."""
    runs = write_ladder(tmp_path, "griffin", settings={"data.path": "corpus"})
    scale, loss = ("griffin_20m", SIZES["20m"], 2**27), TRUTH.loss(SIZES["20m"], 2**27)
    runs.append(write_run(tmp_path / "branch", *scale, loss, {"data.path": "./corpus/", "schedule.decay_steps": 10}))
    runs.append(write_run(tmp_path / "mixed", *scale, 1.0, {"data.path": "corpus", "train.length_mix": [[0, 32, 1]]}))
    [found] = fit(tmp_path / "out", *runs, "size=1b", "tokens=20B")
    assert (found["label"], len(found["points"])) == ("griffin", 10)
    planned = compose(["model=griffin_1b", "model.vocab_size=32768"]).model
    assert found["prediction"]["parameters"] == meta_model(planned).num_parameters()
    assert "griffin train.length_mix=[[0, 32, 1]], as in" in caplog.text


@pytest.mark.slow
def test_runs_that_do_not_settle_their_law_get_a_warning(ladder, tmp_path, caplog):
    fit(tmp_path / "out", *ladder)
    assert "do not settle" not in caplog.text
    fit(tmp_path / "out", *write_ladder(tmp_path, "tnl", TRUTH._replace(E=0.05)))
    assert "do not settle the law of tnl" in caplog.text
    faint = TRUTH._replace(A=2.0)  # The size changes the loss by less than the noise does.
    found = fit_law(*GRID, faint.loss(*GRID) * (1 + 0.003 * np.resize([1, -1], 9)))
    assert found.is_noisy and len(found.noise) > 10


@pytest.mark.slow
def test_runs_that_cannot_give_one_law_are_refused(ladder, tmp_path):
    scale = "tnl_20m", SIZES["20m"], 2**28
    rising = write_ladder(tmp_path / "rising", "tnl", TRUTH._replace(A=-40.0))
    refusals = {
        r"tnl, as in .*tnl_50m.*, has 6 run\(s\), of 2 size": ladder[:6],
        "does not fall clearly": rising,
        "different texts": [*ladder, write_run(tmp_path / "b", *scale, 3.0, {"data.path": "books"})],
        "same data and validation.tokens": [*ladder, write_run(tmp_path / "a", *scale, 3.0, {"validation.tokens": 64})],
        "different tokenizers": [*ladder, write_run(tmp_path / "c", *scale, 3.0, {"data.tokenizer": "mine"})],
    }
    for message, runs in refusals.items():
        with pytest.raises(RunError, match=message):
            fit(tmp_path / "out", *runs)
    for words in (["size=1b"], ["tokens=1B"], ["size=1b", "parameters=1B", "tokens=1B"]):
        with pytest.raises(ConfigError, match="takes tokens, and either size or parameters"):
            fit(tmp_path / "out", *ladder, *words)
    assert not (tmp_path / "out").exists()
