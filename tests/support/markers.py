"""The `quick` and `slow` tests, each as a name and a pattern for the ids of its parameters."""

from fnmatch import fnmatchcase

# A sample to run while working. A new op joins it by itself, through its record.
QUICK = [
    ("test_each_entry_selects_a_test", "*"),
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
    ("test_no_product_is_spent_that_is_not_needed", "reference-*"),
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
# CI has two cores and leaves these out. Each either runs in the suite on a GPU machine, or
# overlaps a check that CI keeps.
SLOW = [
    # Commands and examples that start their own processes.
    ("test_workers_time_what_they_have_compiled", "*"),
    ("test_the_command_times_checks_saves_and_charts", "*"),
    ("test_workers_compile_together_and_take_turns", "*"),
    ("test_a_worker_that_hangs_is_stopped", "*"),
    ("test_finetune_example", "*"),
    ("test_loss_curve_example", "*"),
    ("test_the_example_starts_with_torchrun", "*"),
    ("test_demo_learns_and_tracks_its_twin", "*"),
    # Kernels.
    ("test_every_kernel_compiles_within_the_limits", "sm_[19]*"),
    ("test_every_kernel_compiles_within_the_limits", "gfx*"),
    ("test_programs_stride_over_the_remaining_tiles", "xpu-*"),
    ("test_wide_norms", "*-65537"),
    ("test_weight_gradient_error_does_not_grow_with_chunks", "*"),
    # The losses give each row a program, which is slow to interpret, and which only a GPU can race.
    ("test_many_rows_are_right_and_deterministic", "*entropy"),
    ("test_many_rows_are_right_and_deterministic", "*divergence"),
    ("test_many_rows_are_right_and_deterministic", "*log_probs"),
    ("test_any_sample_meets_the_error_bound", "kernels-*divergence"),
    ("test_cases_run_in_the_interpreter", "*divergence-?????-*"),
    ("test_cases_run_in_the_interpreter", "*norm-65537-*"),
    ("test_wide_rows", "divergence"),
    ("test_wide_rows", "dyt"),
    ("test_wide_rows", "group_norm"),
    ("test_many_rows_are_right_and_deterministic", "group_norm"),
    ("test_any_sample_meets_the_error_bound", "kernels-group_norm"),
    ("test_backward_by_slabs_of_classes", "*bfloat16"),
    ("test_token_losses_with_a_sharded_vocabulary", "kernels"),
    ("test_any_sample_meets_the_error_bound", "kernels-moe_experts"),
    # Trainers. CI keeps every trainer with and without LoRA, and SFT under ZeRO-3.
    ("test_deepspeed_zero_3", "D*"),
    ("test_a_compiled_trainer", "*"),
    ("test_sft_trainer", "lora-*"),
    ("test_sft_trainer", "padding_free-*"),
    ("test_trainers_reach_the_same_loss", "*"),
    ("test_pretrained_loss_curve_with_gradient_accumulation", "*"),
    # Ops under torch.compile.
    ("test_inductor_meets_the_error_bound_in_one_graph", "*-static"),
    ("test_inductor_meets_the_error_bound_in_one_graph", "token_losses-*"),
    ("test_inductor_returns_the_reports_for_any_number_of_tokens", "*"),
    ("test_adapter_compiles_whole", "*"),
    # Compiling on two ranks.
    ("test_fsdp_compiled", "False-*"),
    ("test_tensor_and_sequence_parallel_decoder", "inductor"),
    ("test_tensor_and_sequence_parallel_llama", "*-aot_eager"),
    # Traces of patched models. CI keeps some of the census, and other cases of most of these.
    *(
        ("test_traced_steps_match_with_no_new_graph_break", family)
        for family in ("bloom", "cohere", "deepseek*", "doge", "gemma?", "gpt*", "lfm2", "opt")
    ),
    *(
        ("test_compiled_step_needs_no_dense_mask", family)
        for family in ("bert", "gemma?", "gpt*", "mi?tral", "qwen2*vl")
    ),
    ("test_a_window_takes_no_more_graphs_than_the_stock_model", "*"),
    ("test_one_graph_serves_lengths_on_both_sides_of_a_window", "pa*"),
    ("test_one_graph_takes_any_padding_and_any_labels", "g*"),
    ("test_one_model_takes_plain_padded_and_packed_batches_in_turn", "llama"),
    ("test_inductor_takes_a_token_count_that_depends_on_data", "*"),
    ("test_a_function_that_is_rebound_after_compiling_is_obeyed", "rotate_half"),
    ("test_all_layers_and_all_shapes_share_one_graph", "*"),
    ("test_a_copy_is_compiled_and_unpatch_undoes_it", "deepcopy"),
    ("test_a_whole_model_compiles_to_one_graph_that_follows_peft", "patch last"),
    ("test_compiled_layers_with_checkpointing", "patch last"),
    ("test_fsdp_with_lora", "*-aot_eager"),
    ("test_a_loss_on_what_a_checkpointed_layer_lets_out", "True"),
    ("test_filler_does_not_reach_the_balancing_loss", "*"),
    ("test_plain_batches_are_replayed_while_their_shape_repeats", "*"),
    ("test_the_stock_attention_takes_a_row_with_filler", "*"),
    ("test_hooks_and_outer_checkpoints_run_without_graphs", "*"),
    ("test_dropout_in_a_checkpoint_is_drawn_again_with_the_same_mask", "*"),
    ("test_ddp_and_autocast", "*"),
    # Every family is still pickled, and one is copied in every way.
    ("test_a_copy_is_patched_and_independent", "*-deepcopy"),
    ("test_a_copy_is_patched_and_independent", "*-torch.save"),
]
ENTRIES = {("quick", *entry) for entry in QUICK} | {("slow", *entry) for entry in SLOW}


def entries_that_select(item):
    """The ENTRIES that match a test that pytest has collected."""
    name, _, parameters = item.name.removesuffix("]").partition("[")
    return {
        (marker, test, ids)
        for marker, test, ids in ENTRIES
        if test == name and fnmatchcase(parameters, ids)
    }
