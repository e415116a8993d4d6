-- The script's arguments as tables, for the parts that a usual call does not reach.

local function counter(row)
  local number, kind, _, _, extras, amount, capacity, period = struct.unpack(ROW, ARGV[1], row)
  local set, whole, overage, _, _, ends = struct.unpack(DETAILS, ARGV[1], row + DETAILS_OFFSET)
  return {
    row = row, number = number, kind = kind, extras = extras, amount = amount, capacity = capacity,
    period = period, set = KEYS[set], whole = whole == 1, overage = overage, ends = ends,
  }
end

local function call()
  local mode, _, cost, times, since, token, quotas_only = struct.unpack(CALL, ARGV[2])
  local afresh = mode == RESET
    or mode == RESTORE and select(3, struct.unpack(RESTORING, ARGV[2], CALL_SIZE + 1)) == 1
  return {
    mode = mode, cost = cost, times = times, since = since, token = token, afresh = afresh,
    quotas_only = quotas_only == 1,
  }
end

return counter, call
