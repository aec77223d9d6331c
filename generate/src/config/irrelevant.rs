//! The options of `config.json` that do not change the logits.

/// Older versions of transformers save all of these with every model.
pub(super) fn is_irrelevant(name: &str) -> bool {
    name.starts_with('_')
        || [ORIGIN, TRAINING, EXECUTION, TOKENS, OTHER_HEADS, DECODING].concat().contains(&name)
}

const ORIGIN: &[&str] = &[
    "finetuning_task",
    "is_llama_config",
    "name_or_path",
    "task_specific_params",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
];

const TRAINING: &[&str] = &[
    "attention_dropout",
    "attn_pdrop",
    "embd_pdrop",
    "gradient_checkpointing",
    "initializer_range",
    "loss_type",
    "max_sequence_length",
    "n_ctx",
    "pretraining_tp",
    "resid_pdrop",
    "tf_legacy_loss",
];

/// How transformers computes, and what it returns.
const EXECUTION: &[&str] = &[
    "attn_implementation",
    "cache_implementation",
    "chunk_size_feed_forward",
    "dtype",
    "experts_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_past",
    "reorder_and_upcast_attn",
    "return_dict",
    "torch_dtype",
    "torchscript",
    "use_bfloat16",
    "use_cache",
];

const TOKENS: &[&str] = &[
    "bos_token_id",
    "decoder_start_token_id",
    "n_special",
    "pad_token_id",
    "predict_special_tokens",
    "prefix",
    "sep_token_id",
    "tokenizer_class",
    "unk_token_id",
];

/// Of classifiers, and of models with an encoder.
const OTHER_HEADS: &[&str] = &[
    "cross_attention_hidden_size",
    "id2label",
    "is_decoder",
    "label2id",
    "num_labels",
    "problem_type",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
    "tie_encoder_decoder",
];

/// How tokens are chosen, which a request decides.
const DECODING: &[&str] = &[
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "bad_words_ids",
    "begin_suppress_tokens",
    "diversity_penalty",
    "do_sample",
    "early_stopping",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "output_scores",
    "remove_invalid_values",
    "repetition_penalty",
    "return_dict_in_generate",
    "suppress_tokens",
    "target_lookbehind",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
];
