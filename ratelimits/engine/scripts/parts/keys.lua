-- A key of records holds a header, the records, and a directory that says whose each record is.
--
-- The header has the key's expiry, and the shape of the budget whose records come first, in that
-- budget's order. So the usual call walks the records, never reads the directory, and writes the
-- records back in place. This file is for the calls that write a whole key.

local keys = {}

-- For a key that is new, or has another budget's shape. Returns a value that starts with this
-- budget's records, and a table: `charged(row, units, more)` is told of each charge,
-- `close(records, expiry)` gives the arguments for `save`, and `moves` has any moves by row.
function keys.open(position, stored, now)
  local key, shape, last_row, next_key, first_row = struct.unpack(KEY, ARGV[1], position)
  if stored then return use('rearrange')(key, shape, first_row, last_row, stored, now) end
  local directory = string.sub(ARGV[1], last_row + ROW_SIZE, next_key - 1)
  return struct.pack(HEADER, 0, 0) .. string.rep(BLANK, #directory / ENTRY_SIZE), {
    moves = {},
    charged = function() end,
    close = function(records, expiry) return records .. directory, shape, expiry, 0 end,
  }
end

-- `old_expiry` is the one that the key has now, or 0 if there is no key.
function keys.save(now, key, body, shape, expiry, old_expiry)
  -- Setting an expiry is much of a write's work. So a key with over ten minutes to live lives to
  -- the end of a minute, and its next writes in that minute leave the expiry alone.
  if expiry - now > 10 * MINUTE then expiry = expiry + -expiry % MINUTE end
  local value = struct.pack(HEADER, expiry, shape) .. body
  if expiry <= now then
    if old_expiry > 0 then redis.call('DEL', KEYS[key]) end
  elseif expiry == old_expiry then
    redis.call('SET', KEYS[key], value, 'KEEPTTL')
  else
    local grace = select(2, struct.unpack(CALL, ARGV[2])) > 0 and GRACE or 0
    redis.call('SET', KEYS[key], value, 'PX', string.format('%d', expiry - now + grace))
  end
end

return keys
