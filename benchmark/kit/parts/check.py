"""`moeity check`, with a process for each group of cases, so that a fault spoils only its own."""

from collections import Counter

from ..children import call, call_all, moeity
from ..part import Task, Verdict


def run(task: Task) -> Verdict:
    names = call(task, moeity(task, "check", "--list")).output.split()
    groups = list(dict.fromkeys(name.partition("::")[0] for name in names))
    inputs = 1 if task.settings.is_small else 16
    commands = [
        moeity(task, "check", "--json", "--cases", inputs, "--only", f"{it}::") for it in groups
    ]
    task.say(f"Inputs of a random case: {inputs}. On a card each case also runs as a graph.")
    task.table("Group", "Passed", "Skipped", "Seconds", "Verdict")
    has_passed = bool(groups)
    for group, ended in zip(groups, call_all(task, commands), strict=True):
        cases = (ended.report() or {}).get("cases", [])
        counts = Counter(case["result"] for case in cases)
        failed = [f"`{it['name']}` ({it['mode']})" for it in cases if it["result"] == "failed"]
        verdict = f"**failed**: {', '.join(failed)}" if failed else ended.verdict
        task.row(group, counts["passed"], counts["skipped"], f"{ended.seconds:.0f}", verdict)
        has_passed &= ended.status == 0
    return Verdict.of(has_passed)
