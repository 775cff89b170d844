"""Has Holistic Trace Analysis read a directory of our traces, and holds it to what they contain."""

import json
import sys
from pathlib import Path

from hta.trace_analysis import TraceAnalysis


def main(directory: Path, ranks: int) -> None:
    analysis = TraceAnalysis(trace_dir=str(directory), include_last_profiler_step=True)
    assert sorted(analysis.t.traces) == list(range(ranks)), sorted(analysis.t.traces)
    names = analysis.t.symbol_table.get_sym_table()
    breakdown = analysis.get_temporal_breakdown(visualize=False).set_index("rank")

    for rank in range(ranks):
        events = json.loads((directory / f"rank{rank}_trace.json").read_text())["traceEvents"]
        kernels = [event for event in events if event.get("cat") == "kernel"]
        table = analysis.t.get_trace(rank)
        found = table[table["cat"].map(names.__getitem__) == "kernel"].sort_values("index")
        assert [names[name] for name in found["name"]] == [it["name"] for it in kernels], rank
        assert list(found["iteration"]) == [it["args"]["moeity"]["step"] for it in kernels], rank
        assert (found["index_correlation"] > 0).all(), f"rank {rank} has a kernel with no launch"

        for column, is_communication in [
            ("compute_time(us)", False),
            ("non_compute_time(us)", True),
        ]:
            times = [
                it["dur"] for it in kernels if it["name"].startswith("nccl") == is_communication
            ]
            # It rounds both ends of each event to whole microseconds.
            assert times and abs(breakdown.loc[rank, column] - sum(times)) <= 2 * len(times), (
                breakdown
            )
    print(f"Holistic Trace Analysis read {ranks} ranks of {len(kernels)} kernels")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
