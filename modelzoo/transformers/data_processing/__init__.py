"""The transformers' data. Model folders and users import the modules at this level, so they stay here.

Model        Data processors    Their keys         prepare_data.py
GPT          processors         input_config       text_to_hdf5 (from Python, dataset_to_hdf5)
BERT         bert_processors                       text_to_csv
classifier   glue_processors                       text_to_tsv
T5           t5_processors      t5_input_config    text_to_pieces

A model's data.py reaches them through `data_functions`, and their bases are in `loading` and
`example_processor`. The processors' parts are in `reading`, and those of the commands in `preparing`.
"""
