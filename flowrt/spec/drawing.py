"""A flow's graph, for a terminal or as Mermaid source."""

from flowrt.spec.model import GATEWAY, FlowSpec, PodSpec


def text(spec: FlowSpec) -> str:
    """Pods run down the page. Each column carries one edge, as in a history graph."""
    lines = []
    # What each column leads to, or None while it is free.
    columns: list[str | None] = [GATEWAY]
    width = max(len(name) for name in (GATEWAY, *(pod.name for pod in spec.pods)))
    for name, detail in [(GATEWAY, ""), *((pod.name, _detail(pod)) for pod in spec.pods)]:
        here, *joining = [index for index, target in enumerate(columns) if target == name]
        if joining:
            lines.append(_junction(columns, here, joining, "┴╯"))
        for index in joining:
            columns[index] = None
        marks = ["●" if n == here else "│" if target else " " for n, target in enumerate(columns)]
        lines.append((" ".join(marks), f"{name:{width}}  {detail}"))
        consumers = (pod.name for pod in spec.pods if name in pod.needs)
        columns[here], others = next(consumers, None), list(consumers)
        forks = list(range(len(columns), len(columns) + len(others)))
        columns += others
        if forks:
            lines.append(_junction(columns, here, forks, "┬╮"))
        elif columns[here]:
            lines.append((" ".join("│" if target else " " for target in columns), ""))
    margin = max(len(art) for art, _ in lines)
    return "\n".join(f"{art:{margin}}  {label}".rstrip() for art, label in lines)


def _junction(
    columns: list[str | None], here: int, ends: list[int], corners: str
) -> tuple[str, str]:
    art = ""
    for index, target in enumerate(columns):
        crossing = here < index < ends[-1]
        if index in ends:
            art += corners[index == ends[-1]]
        else:
            art += "├" if index == here else "│" if target else "─" if crossing else " "
        art += "─" if here <= index < ends[-1] else " "
    return art.rstrip(), ""


def _detail(pod: PodSpec) -> str:
    options = pod.options
    notes = [pod.executor.recipe.name if pod.executor else "join"]
    if options.shards and options.shards > 1:
        notes.append(f"{options.shards} shards")
    if options.replicas != 1:
        notes.append(
            "one per core" if options.replicas == "auto" else f"{options.replicas} replicas"
        )
    if pod.stateful:
        notes.append("reads" if options.read_only else "writes")
    return ", ".join(notes)


def mermaid(spec: FlowSpec) -> str:
    nodes = {name: f"n{n}" for n, name in enumerate([GATEWAY, *(pod.name for pod in spec.pods)])}
    lines = ["flowchart LR", f'    n0(["{GATEWAY}"])']
    for pod in spec.pods:
        lines.append(f'    {nodes[pod.name]}["{pod.name}<br>{_detail(pod)}"]')
        lines += [f"    {nodes[need]} --> {nodes[pod.name]}" for need in pod.needs]
    return "\n".join(lines)
