"""Tables with named columns: delimited text, workbooks, Parquet files and data frames."""
