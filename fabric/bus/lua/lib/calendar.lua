-- Days are UTC days, counted from 1970-01-01. Redis's Lua has no date functions.

-- The first day of a day's month. Years that start on 1 March end with their leap day, and their months
-- repeat a pattern of 153 days in five.
local function first_of_month(day)
  local floor = math.floor
  local of_era = (day + 719468) % 146097 -- an era is 400 years
  local year = floor((of_era - floor(of_era / 1460) + floor(of_era / 36524) - floor(of_era / 146096)) / 365)
  local of_year = of_era - (365 * year + floor(year / 4) - floor(year / 100))
  return day - (of_year - floor((153 * floor((5 * of_year + 2) / 153) + 2) / 5))
end

return first_of_month
