"""The tests of `pytest -m quick`. A new op joins them by itself, through its record."""

from fnmatch import fnmatchcase

# The name of a test, and a pattern for the ids of its parameters.
QUICK = [
    ("test_each_quick_entry_selects_a_test", "*"),
    # Every op, forward and backward, through its reference and its kernels.
    ("test_every_public_op_has_a_record", "*"),
    ("test_the_registered_schemas_are_the_pinned_ones", "*"),
    ("test_every_layout_dtype_and_option", "*"),
    ("test_each_input_alone_gets_its_gradient", "*"),
    ("test_bad_arguments_raise_alike_everywhere", "*"),
    ("test_vmap_over_rows_is_one_call_of_the_op", "*"),
    # The loss head.
    ("test_all_options_at_once", "*"),
    ("test_frozen_operands_save_their_gemm", "*"),
    ("test_products_are_spent_on_scored_tokens_only", "*"),
    # torch.compile and torch.export.
    ("test_graphs_of_rms_norm", "*"),
    ("test_ops_in_the_graphs_of_the_fused_loss", "*"),
    ("test_residual_around_a_norm_under_inductor", "*"),
    ("test_export_keeps_the_op", "*"),
    # patch.
    ("test_eager_step_runs_the_expected_ops", "llama"),
    ("test_eager_step_runs_the_expected_ops", "qwen3"),
    ("test_compiled_step_needs_no_dense_mask", "llama"),
    ("test_eager_steps_match_and_the_report_is_true", "mistral"),
    ("test_the_kernels_take_the_stock_step", "llama-*"),
    ("test_a_pickle_from_the_first_release_still_opens", "*"),
    # compat.
    ("test_adapter_matches_its_formula", "*float32"),
]


def entries_that_select(item):
    """The entries of QUICK that match a test that pytest has collected."""
    name, _, parameters = item.name.removesuffix("]").partition("[")
    return {(test, ids) for test, ids in QUICK if test == name and fnmatchcase(parameters, ids)}
