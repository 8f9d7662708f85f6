"""The figures show the numbers of the run."""

import io

import numpy as np
import pandas as pd
import pytest

import testbed
from testbed import figures
from testbed.figures.intervals import Intervals


def stairs(panel):
    return [patch.get_data() for patch in panel.patches]


def area(drawn):
    return (drawn.values * np.diff(drawn.edges)).sum()


def legend(picture):
    return [text.get_text() for text in picture.legends[0].get_texts()]


def test_latency_curves_cross_the_summary_percentiles(crowded):
    picture = figures.latency(crowded)
    for panel, key in zip(picture.axes, ("ttft_ms", "tpot_ms", "e2e_ms"), strict=False):
        times, shares = panel.lines[0].get_data()
        assert np.interp(crowded.summary[key]["p90"], times, shares) == pytest.approx(0.9, abs=0.01)
        assert panel.get_xlabel().startswith("ms")
    completed = crowded.summary["outcomes"]["length"]
    assert 0 < completed < 300
    assert legend(picture) == [f"{completed} of 300 sequences completed"]


def test_throughput_and_batch_size_fall_to_zero_while_idle(two_bursts):
    tokens, queue, batch, work = (stairs(x)[0].values for x in figures.throughput(two_bursts).axes)
    expected = np.repeat([2, 0, 1], [20, 160, 20])
    np.testing.assert_allclose(batch, expected, atol=1e-6)
    np.testing.assert_allclose(tokens, 100 * expected, atol=1e-6)
    assert not queue.any()
    np.testing.assert_equal(work[[0, 5, 100, 180, 199]], [40, 2, np.nan, 20, 1])


def test_replicas_add_up(crowded):
    def sampled(**which):
        panel = figures.throughput(crowded, **which).axes[0]
        return area(stairs(panel)[0]) / (1e3 if crowded.summary["simulated_s"] < 5 else 1)

    by_replica = crowded.steps.groupby("replica")["sampled_tokens"].sum()
    assert sampled() == pytest.approx(by_replica.sum())
    assert sampled(replica=1) == pytest.approx(by_replica[1])


def test_intervals_agree_with_a_count_of_every_millisecond():
    random = np.random.default_rng(0)
    parts, exact = [], np.zeros(2000)
    for replica in range(3):
        durations, gaps, values = random.integers([1, 0, 0], [25, 3, 50], (60, 3)).T
        starts = np.cumsum(durations + 9 * gaps) - durations
        steps = {"time_ms": starts * 1.0, "duration_ms": durations * 1.0, "value": values}
        parts.append(pd.DataFrame({"replica": replica, "step": range(60), **steps}))
        for start, duration, value in zip(starts, durations, values, strict=True):
            exact[start : start + duration] += value
    intervals = Intervals(pd.concat(parts).sort_values("time_ms"), 2000)
    mean, peak = intervals.level(intervals.steps["value"])
    np.testing.assert_allclose(mean, exact.reshape(200, 10).mean(axis=1), atol=1e-9)
    np.testing.assert_equal(peak, exact.reshape(200, 10).max(axis=1))


def test_the_pool_stacks_shared_used_cached_and_free(crowded):
    picture = figures.pool(crowded)
    free, cached, used, shared, peak = (drawn.values for drawn in stairs(picture.axes[0]))
    assert (free == 80).all()
    assert (np.diff([shared, used, cached, free], axis=0) > -1e-6).all()
    assert shared.max() > 0
    assert (peak > used - 1e-6).all()
    assert stairs(picture.axes[-1])[0].values.sum() == crowded.summary["preemptions"] > 0
    assert legend(picture)[:4] == ["shared", "used, not shared", "cached", "free"]


def test_an_idle_pool_keeps_its_cache(two_bursts):
    _, cached, used, *_ = (drawn.values for drawn in stairs(figures.pool(two_bursts).axes[0]))
    assert (used[100], cached[100]) == pytest.approx((0, 2))
    assert two_bursts.steps["cached_blocks"].iloc[-1] == 2


def test_timelines_draw_each_phase(two_bursts):
    (panel,) = figures.timelines(two_bursts).axes
    waits, outputs = ([bar[:, 0].tolist() for bar in x.get_segments()] for x in panel.collections)
    assert waits == [[0, 10], [0, 10], [900, 910]]
    assert outputs == [[10, 100], [10, 100], [910, 1000]]


def test_timelines_of_a_large_run_choose_a_stretch(crowded):
    def shown(**which):
        return [x.get_text() for x in figures.timelines(crowded, **which).axes[1].get_yticklabels()]

    requests = crowded.requests
    waits = requests["first_token_ms"].fillna(requests["finish_ms"]) - requests["arrival_ms"]
    usual = shown()
    assert len(usual) == 40
    assert requests["id"][waits.idxmax()] in usual
    assert shown(start_ms=requests["arrival_ms"][290]) == requests["id"][290:].tolist()
    assert shown(ids=requests["id"][[7, 3]]) == requests["id"][[3, 7]].tolist()


def test_side_by_side_has_a_bar_for_each_run(crowded, two_bursts):
    (panel,) = figures.side_by_side([crowded, two_bursts, two_bursts], metrics="e2e_ms.p99").axes
    assert [bar.get_width() for bar in panel.patches] == [
        crowded.summary["e2e_ms"]["p99"],
        100,
        100,
    ]
    assert [label.get_text() for label in panel.get_yticklabels()] == ["crowded", "run 1", "run 2"]


def test_a_sweep_has_a_line_for_each_setting_with_its_intervals(swept, folder):
    picture = figures.sweep(folder / "sweep", metrics=["ttft_ms.p99"])
    points = swept[swept["description"] == "=1+1"].sort_values("pool.num_blocks")
    line, _, (bars,) = picture.axes[0].containers[0]
    assert line.get_xdata().tolist() == [0, 20, 400]
    np.testing.assert_equal(line.get_ydata().astype(float), points["ttft_ms.p99"].to_numpy())
    ends = points[["ttft_ms.p99_ci_low", "ttft_ms.p99_ci_high"]].iloc[1]
    np.testing.assert_allclose(bars.get_segments()[1][:, 1], ends)
    assert legend(picture) == ["=1+1", r"<i>\$x^\$"]
    figures.sweep(swept, x="description", metrics="preemptions").savefig(io.BytesIO())


def test_a_figure_shows_itself_in_jupyter(two_bursts):
    assert figures.timelines(two_bursts)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("draw", "options", "cause"),
    [
        (figures.pool, {"replica": 5}, r"replica 5 ran no step; those that did are \[0, 1\]"),
        (figures.timelines, {"ids": ["nobody"]}, "no request 'nobody'"),
        (figures.timelines, {"start_ms": 1e9}, "no request arrives"),
        (figures.side_by_side, {"metrics": ["ttft.p99"]}, "did you mean 'ttft_ms.p99'"),
        (figures.sweep, {}, "not a sweep folder"),
    ],
)
def test_a_wrong_choice_is_named(crowded, draw, options, cause):
    with pytest.raises(testbed.InputError, match=cause):
        draw(crowded.path, **options)


def test_the_wait_for_the_first_token_is_split_and_has_its_limit():
    """One sequence at a time, in steps of 10 ms: the second waits for all three of the first."""
    scenario = {
        "cost": {"kind": "constant"},
        "scheduler": {"max_num_seqs": 1, "max_num_batched_tokens": 16},
        "goodput": {"ttft_ms": 25},
        "workload": {"requests": [{"prompt_len": size, "max_tokens": 3} for size in (16, 32)]},
    }
    dots, bars = figures.first_token(testbed.run(scenario, "cpu")).axes
    ttft, prefill, limit = (list(line.get_ydata()) for line in dots.lines)
    assert (ttft, prefill, limit) == ([10, 50], [10, 20], [25, 25])
    assert [bar.get_width() for bar in bars.patches] == [0, 30, 10, 20]


def test_a_tier_is_drawn_from_its_transfers(tmp_path):
    """The second prompt pushes the first out of the device, and the third loads it again."""
    requests = [
        {"at_ms": 100 * at, "prompt": [first] * 65, "max_tokens": 1}
        for at, first in enumerate((1, 2, 1))
    ]
    scenario = {
        "cost": {"kind": "constant"},
        "pool": {"num_blocks": 5, "tiers": [{"name": "host", "num_blocks": 50}]},
        "workload": {"requests": requests},
    }
    for _ in range(2):  # the second replaces the first
        run = testbed.run(scenario, "cpu", out=tmp_path / "run")
    moved = run.transfers.groupby("direction")["blocks"].sum()
    assert 16 * moved["load"] == run.summary["cached_tokens_by_tier"]["host"] == 64
    assert figures.tiers(run).axes[0].patches[0].get_data().values[-1] == 8
