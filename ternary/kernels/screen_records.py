"""What Python and the kernels that find the best logits agree on."""

from ternary.kernels.records import declare_arguments, record_type

SIDE = 64  # a row is rotated as a rectangle of this width
RECENT_STATES = 64  # whose mean is the next centre
LOT = 64  # rows in an item of `sift` or `peaks`
STAGE = record_type("weights scales carries variances")
# One hidden state. `share` is its length along the centre, `rest_squared` the square of the rest's, and `offset` what
# its estimates lack. `sift` leaves the rows that may reach `level` among the `found`.
QUERY = record_type("estimates stripes found", "share rest_squared offset level")
# Its `listed` candidates, of which the first `fixed` are wanted whatever their logits, and `scored` have exact ones.
# `likeliest` rows are scored to learn the level of the `best`-th. `check` becomes NaN if a logit is not finite.
SHORTLIST = record_type("best likeliest fixed listed scored overflows rescored", "check")

declare_arguments(
    "project", "input input_stride out out_stride columns group factors outer inner mean centre queries recent seen"
)
declare_arguments("peaks", "input input_stride columns out out_stride")
declare_arguments("likeliest", "input columns peaks shortlist ids logits")
_FOUND = "query found found_logits"
declare_arguments("sift", f"{_FOUND} rows columns segments stages stage_count centre peaks")
declare_arguments("exclude_fixed", "query shortlist ids")
declare_arguments("shortlist", f"{_FOUND} shortlist ids logits exact picks places tile limit round rescored_rows")
