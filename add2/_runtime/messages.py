"""What a user is shown of a compiler's output."""

# What the compiler calls the lines that the user wrote.
USER_FILE = "<expression>"


def first_errors(output: str) -> str:
    """The rest follow from them."""
    lines = output.splitlines()
    errors = [line for line in lines if "error" in line]
    about_expression = [line for line in errors if line.startswith(USER_FILE)]
    return "\n".join(line[:300] for line in (about_expression or errors or lines[-3:])[:3])
