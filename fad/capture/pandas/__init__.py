"""pandas Series and DataFrames as data. fad itself never imports pandas."""
