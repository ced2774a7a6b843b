"""Turn text into pre-training data. `python prepare_data.py --help` lists the flags."""

from modelzoo.transformers.data_processing.text_to_csv import main

if __name__ == "__main__":
    main()
