"""Data for the transformer models. Users and copied model folders import these modules, so do not move them.

Model        Data processors and their keys    prepare_data.py
GPT          processors, input_config          text_to_hdf5 (from Python, dataset_to_hdf5)
BERT         bert_processors                   text_to_csv
classifier   glue_processors                   text_to_tsv
T5           t5_processors                     text_to_pieces
any, direct  hugging_face_processors

A model's data.py builds its loaders with `data_functions`. The processors' base classes are in `loading` and
`example_processor`. `reading` has the helpers of the processors, and `preparing` those of prepare_data.py.
"""
