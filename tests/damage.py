"""Ways in which a file gets damaged, for property tests."""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from csrun.errors import UserError


def quick(examples):
    """Hypothesis settings for a fixed, repeatable set of examples, with no shrinking."""
    return settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def damage(content, random):
    """Damage `content` near a non-zero byte, since most of an HDF5 file is padding."""
    content = bytearray(content)
    place = random.choice([place for place, byte in enumerate(content) if byte])
    place = min(place + random.choice([0, 0, 1, 3]), len(content) - 1)
    length = min(random.choice([1, 4, 8, 512]), len(content) - place)
    match random.choice(["flip", "flip", "flip", "zeros", "ones", "noise", "cut", "drop"]):
        case "flip":
            content[place] ^= 1 << random.randrange(8)
        case "zeros":
            content[place : place + length] = bytes(length)
        case "ones":
            content[place : place + length] = b"\xff" * length
        case "noise":
            content[place : place + length] = random.randbytes(length)
        case "cut":
            del content[place:]
        case "drop":
            del content[place : place + length]
    return bytes(content)


randoms = st.randoms(use_true_random=True)


def outcome(read, path):
    """What `read` returns, or None if it refuses with a short message that names the file."""
    try:
        return read()
    except UserError as error:
        assert path.name in str(error)
        assert len(str(error).encode()) < 5000
        return None
