-- A token bucket that lets a call through only when it is empty. Its capacity is the queue's
-- length.

local bucket = algorithm(TOKEN_BUCKET)

local function count(stored, at, now, units, room, max_wait, amount, period)
  local full = max_wait > 0 and bucket.count(stored, at, now, 0, FOREVER, -1, amount, period) > room
  local level, wait, reset, record, expiry, size = bucket.count(
    stored, at, now, units, room < FOREVER and 0 or room, full and 0 or max_wait, amount, period)
  return level, wait, reset, record, expiry, size, level > room and {queue_full = true} or nil
end

if only_count then return count end

local operations = {}
for name, operation in pairs(bucket) do operations[name] = operation end
operations.count = count
return operations
