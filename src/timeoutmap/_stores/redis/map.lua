-- What every step of a map on Redis begins with: see `Keys` in protocols.py.
-- Lists come and go as lines of tab-separated fields: a client packs one argument far faster than
-- a thousand. `..` keeps only 14 digits of a number, so every number is written with `int`.

local META, DUE, SEEN, OWN, VALUES, LOG, MARKS, REMOVALS, TAGS, WRITER = unpack(KEYS)
local step, kind, pauses = ARGV[1], ARGV[2], ARGV[3]
local call, concat, match, format, number = redis.call, table.concat, string.match, string.format, tonumber
local function int(value) return format('%d', value) end

local wall_us, rounding = number(ARGV[4]), 0  -- a caller's clock may stand in for the server's
if not wall_us then
  local time = call('TIME')
  wall_us, rounding = time[1] * 1000000 + time[2], 1
end
local wall = math.floor(wall_us / 1000)

local head = call('HMGET', META, 'format', 'kind', 'pauses', 'shape', 'wall', 'horizon', 'lost', 'skew', 'idle')
local meta = {format = number(head[1]), kind = head[2], pauses = head[3], shape = head[4],
  wall = number(head[5]), horizon = number(head[6]), lost = number(head[7]), skew = number(head[8]),
  idle = number(head[9]) or 0}
if meta.format and meta.format > FORMAT then return {'format', meta.format} end
if match(pauses, '%?') then pauses = meta.pauses or match(pauses, '%a+') end  -- we don't insist
if meta.format and kind ~= '' and (meta.kind ~= kind or meta.pauses ~= pauses) then
  return {'terms', meta.kind, meta.pauses}
end

-- An eviction policy deletes any one of our structures without a word. The rest are then worthless.
local function shape()
  return format('%d %d %d %d',
    call('ZCARD', DUE), call('HLEN', SEEN), call('HLEN', OWN), call('HLEN', VALUES))
end
-- `get` is the one step that has to be quick, and it makes this check only where it matters.
local exists = meta.format and (step == 'get' or meta.shape == shape())
if not exists then meta = {kind = kind, pauses = pauses, wall = wall, horizon = wall, lost = 0, idle = 0} end

local stored = {}  -- the fields of `meta` that needn't be saved unless they change
local function load(names)
  for i, value in ipairs(call('HMGET', META, unpack(names))) do
    meta[names[i]], stored[names[i]] = number(value) or value, number(value) or value
  end
end

-- The map's time, as in `MapTime` of sql/rule.py, and the limit on forgiveness, as in `Debt`.
local back = math.max(meta.wall - wall, 0)
meta.lost, meta.horizon, meta.skew = meta.lost - back, meta.horizon - back, (meta.skew or 0) + back
local forgives, stops_at = meta.pauses == 'forgive', meta.horizon + meta.idle
local is_paused = forgives and wall > stops_at
local forgiven, is_pausing = {}, 0  -- the start and the end of each of the last few pauses
local resumed = {}  -- what the end of this pause would change in `meta`

if is_paused or step ~= 'get' then
  if exists then load({'forgiven', 'stalls', 'longest', 'long_pauses', 'owed'}) end
  for start, finish in string.gmatch(meta.forgiven or '', '(%d+),(%d+)') do
    forgiven[#forgiven + 1] = {start - back, finish - back}
  end
  local run = #forgiven > 0 and math.min(wall, stops_at) - forgiven[#forgiven][2] or FAR
  local long_pauses, owed, longest = meta.long_pauses or 0, meta.owed or 0, meta.longest or 0
  local is_paid = 2 * run >= owed
  if long_pauses > FREE_PAUSES and not is_paid then is_pausing = 1 end
  if is_paused then
    local unearned, start = wall - stops_at - 2 * run, stops_at
    owed = math.max(math.min(owed + unearned, 2 * longest), 0)
    if unearned > 0 then
      long_pauses = is_paid and 1 or long_pauses + 1
      if long_pauses > FREE_PAUSES then start = start + math.min(unearned, math.floor(longest / 4)) end
    elseif owed == 0 then
      long_pauses = 0
    end
    forgiven[#forgiven + 1] = {start, wall}
    resumed = {lost = meta.lost + wall - start, long_pauses = 0, owed = 0}
    if not match(meta.shape, '^0 ') then
      resumed.long_pauses, resumed.owed, resumed.stalls = long_pauses, owed, (meta.stalls or 0) + 1
    end
  end
end
local now, clock_us = wall - (resumed.lost or meta.lost), wall_us + meta.skew * 1000
local least_live = now + 1 - rounding  -- a row with an earlier deadline is overdue

local function split(text)
  local parts = {}
  for part in string.gmatch(text, '[^\n]+') do parts[#parts + 1] = part end
  return parts
end

-- Call a command on many arguments. `unpack` fails at 8,000.
local function many(command, name, args)
  if #args <= 4000 then return #args > 0 and call(command, name, unpack(args)) or {} end
  local replies = {}
  for first = 1, #args, 4000 do
    local reply = call(command, name, unpack(args, first, math.min(first + 3999, #args)))
    for i = 1, type(reply) == 'table' and #reply or 0 do replies[first + i - 1] = reply[i] end
  end
  return replies
end

local steps = {}
