"""What the tests of readers compare."""

TWO = [("good", "pos"), ("bad", "neg")]


def rows(examples):
    return [(each.text, each.label) for each in examples]


def texts(examples):
    return [each.text for each in examples]
