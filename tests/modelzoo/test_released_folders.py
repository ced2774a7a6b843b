"""A model folder that was copied from a release imports these, whether or not today's folders do."""

import pkgutil

import pytest

FROM_ZOO = {
    "losses.language_model": "summed_cross_entropy",
    "losses.t5": "T5ForConditionalGenerationLoss",
    "transformers.data_processing.example_processor": "batch_like",
    "transformers.data_processing.hdf5_layout": "FEATURES VSL_FEATURES",
    "transformers.data_processing.input_config": "GptInputConfig",
    "transformers.data_processing.loading": "section_of",
    "transformers.data_processing.processors": "GptHDF5DataProcessor.dataset GptHDF5DataProcessor.sampler",
    "transformers.data_processing.t5_processors": "T5DynamicDataProcessor.config_class.gives_loss_weight",
    "transformers.data_processing.text_to_csv": "main",
    "transformers.data_processing.text_to_hdf5": "main",
    "transformers.data_processing.text_to_pieces": "main",
    "transformers.data_processing.text_to_tsv": "main",
    "transformers.pytorch.bert.config": "EncoderConfig EncoderSections",
    "transformers.pytorch.bert.encoder": "BertEncoder",
    "transformers.pytorch.gpt2.config": "Gpt2Config ModelConfig",
    "transformers.pytorch.gpt2.data": "PROCESSORS eval_input_dataloader train_input_dataloader",
    "transformers.pytorch.gpt2.model": "Gpt2Model",
    "transformers.pytorch.initializers": "Initializer",
    "transformers.pytorch.key_types": "AttentionType Depth Factor PositionType Rate",
    "transformers.spelling": "any_case",
}
FROM_CSRUN = {
    "errors": "UserError",
    "launch.interpreter": "run_on_appliance",
    "launch.job_context": "mount_hint",
    "user_input.files": "expanded regular",
    "user_input.flags": "FlagParser",
    "user_input.validation": "Section validate",
}


@pytest.mark.parametrize(("package", "imported"), [("modelzoo", FROM_ZOO), ("csrun", FROM_CSRUN)])
def test_what_released_folders_import_is_still_there(package, imported):
    for module, names in imported.items():
        for name in names.split():
            assert pkgutil.resolve_name(f"{package}.{module}:{name}")
