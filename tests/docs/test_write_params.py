from docs.write_params import PAGE, rewritten


def test_the_parameter_reference_is_current(registry):
    page = PAGE.read_text()
    assert page == rewritten(page), "A config class has changed. Run `make docs`."


def test_every_key_of_the_zoo_has_a_description():
    tables = PAGE.read_text().partition("<!-- generated: models -->")[2]
    assert "| `hidden_sizes` |" in tables
    assert [row for row in tables.splitlines() if row.endswith("|  |")] == []
