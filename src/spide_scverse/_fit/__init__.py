"""From a cohort to the record of a fit. Start reading at driver.py."""
