"""Counts the outcomes of a fuzzer's links, so that the fuzzer fails if nearly all of them have the same outcome."""

import os

import probelink
from testkit.image_checks import ALL_RULES, allow_violations


def get_fuzz_run_count(default):
    return int(os.environ.get("PROBELINK_FUZZ_RUNS", default))


def link_ignoring_warnings(*arguments):
    probelink.link(*arguments, on_warning=lambda _: None)


class FuzzOutcomes:
    """Links fuzzed cases in this process and counts outcomes. Any exception except ProbelinkError fails the test."""

    def __init__(self):
        self.linked_count = 0
        self.rejected_count = 0

    def try_link(self, seed, *arguments):
        """Link the case that `seed` generated, and return its error messages, which are empty if it links."""
        try:
            with allow_violations(*ALL_RULES):  # The output may be as invalid as the input, but is still checked.
                link_ignoring_warnings(*arguments)
        except probelink.ProbelinkError as error:
            assert error.args, f"seed {seed}: the error has no message"
            self.rejected_count += 1
            return error.args
        except Exception as error:
            error.add_note(f"seed {seed}: probelink link {' '.join(map(str, arguments))}")
            raise
        self.linked_count += 1
        return ()

    def assert_minimum_fractions(self, *, link_fraction, error_fraction):
        """Assert that the fractions of linked and rejected cases reach `link_fraction` and `error_fraction`."""
        case_count = self.linked_count + self.rejected_count
        summary = f"{self.linked_count} cases linked and {self.rejected_count} were rejected"
        assert case_count > 0, summary
        assert self.linked_count >= link_fraction * case_count, summary
        assert self.rejected_count >= error_fraction * case_count, summary
