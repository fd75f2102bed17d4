"""`kvaudit explain`."""


def explain_command() -> None:
    """List the rules."""
    from kvaudit.core.findings import RULES

    for rule, severity in RULES.items():
        print(f"{rule:<21}{severity}")
