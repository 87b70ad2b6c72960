"""Tables for spreadsheets, in which no label becomes a formula."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype
from xlsxwriter import Workbook
from xlsxwriter.worksheet import Worksheet

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
# Excel's limit, less the heading.
SHEET_ROWS = 2**20 - 1


def write_csv(tables: dict[str, pd.DataFrame], folder: Path) -> None:
    for name, table in tables.items():
        labels = {str(column): values for column, values in table.items() if not is_numeric_dtype(values)}
        guarded = {column: values.map(_guarded, na_action="ignore") for column, values in labels.items()}
        # Without the byte order mark, Excel garbles any label that is not ASCII.
        table.assign(**guarded).to_csv(folder / f"{name}.csv", index=False, encoding="utf-8-sig")


def write_excel(tables: dict[str, pd.DataFrame], path: Path) -> None:
    with Workbook(path, {"constant_memory": True, "nan_inf_to_errors": True, "use_zip64": True}) as book:
        for name, table in tables.items():
            for part, start in enumerate(range(0, max(len(table), 1), SHEET_ROWS), 1):
                _fill(book.add_worksheet(f"{name} {part}" if start else name), table.iloc[start : start + SHEET_ROWS])


def _guarded(label: Any) -> Any:
    return f"'{label}" if isinstance(label, str) and FORMULA.match(label) else label


def _fill(sheet: Worksheet, table: pd.DataFrame) -> None:
    sheet.add_write_handler(str, Worksheet.write_string)
    sheet.set_column(0, table.shape[1] - 1, 16)
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, len(table), table.shape[1] - 1)
    sheet.write_row(0, 0, table.columns)
    for number, row in enumerate(table.itertuples(index=False), 1):
        sheet.write_row(number, 0, [None if pd.isna(value) else value for value in row])
