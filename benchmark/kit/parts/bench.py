"""`moeity bench`. A row that it gains appears here too."""

from ..children import call, moeity
from ..part import Task, Verdict


def run(task: Task) -> Verdict:
    small = ["--small"] if task.settings.is_small else []
    ended = call(task, moeity(task, "bench", "--json", *small))
    if ended.status != 0:
        task.say(f"It {ended.verdict}")
        return Verdict.FAILED
    report = ended.report()
    if report["simulated"]:
        task.say("**These are a simulator's times, which say nothing of a GPU's.**")
    task.table("Row", "Median (µs)", "Times the limit", "The limit")
    for row in report["results"]:
        ratio = f"{row['median_us'] / row['limit_us']:.2f}" if row["limit_us"] else ""
        task.row(row["name"], f"{row['median_us']:,.1f}", ratio, row["limit"] or "")
    return Verdict.PASSED
