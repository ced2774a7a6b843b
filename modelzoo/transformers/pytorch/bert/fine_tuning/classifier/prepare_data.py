"""Turn text into a classifier's data. `python prepare_data.py --help` lists the flags."""

from modelzoo.transformers.data_processing.text_to_tsv import main

if __name__ == "__main__":
    main()
