-- What every step of a map on Redis begins with: see `Keys` in protocols.py.
-- Lists come and go as lines of tab-separated fields: a client packs one argument far faster than
-- a thousand. `..` keeps only 14 digits of a number, so every number is written with `int`.

local META, DUE, SEEN, OWN, VALUES, LOG, MARKS, REMOVALS, TAGS, WRITER = unpack(KEYS)
local step, kind, pauses = ARGV[1], ARGV[2], ARGV[3]
local call, concat, match, format, number = redis.call, table.concat, string.match, string.format, tonumber
local function int(value) return format('%d', value) end

local time = call('TIME')
local wall_us = time[1] * 1000000 + time[2]
local wall = math.floor(wall_us / 1000)

local head = call('HMGET', META, 'format', 'kind', 'pauses', 'shape', 'wall', 'horizon', 'lost', 'skew')
local meta = {format = number(head[1]), kind = head[2], pauses = head[3], shape = head[4],
  wall = number(head[5]), horizon = number(head[6]), lost = number(head[7]), skew = number(head[8])}
if meta.format and meta.format > FORMAT then return {'format', meta.format} end
if pauses == '' then pauses = meta.pauses or 'forgive' end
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
if not exists then meta = {kind = kind, pauses = pauses, wall = wall, horizon = wall, lost = 0} end

-- The map's time, as in `MapTime` of sql/rule.py.
local back = math.max(meta.wall - wall, 0)
meta.lost, meta.horizon, meta.skew = meta.lost - back, meta.horizon - back, (meta.skew or 0) + back
local forgives = meta.pauses == 'forgive'
local has_paused = forgives and wall > meta.horizon
if has_paused then meta.lost = meta.lost + wall - meta.horizon end
local now, clock_us = wall - meta.lost, wall_us + meta.skew * 1000

local stored = {}  -- the fields of `meta` that needn't be saved unless they change
local function load(names)
  for i, value in ipairs(call('HMGET', META, unpack(names))) do
    meta[names[i]], stored[names[i]] = number(value) or value, number(value) or value
  end
end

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

-- Return the map's last few pauses, each as its start and its end, and whether one is new.
local function pauses_forgiven()
  local forgiven = {}
  for start, finish in string.gmatch(meta.forgiven or '', '(%d+),(%d+)') do
    forgiven[#forgiven + 1] = {start - back, finish - back}
  end
  local goes_on = #forgiven > 0 and forgiven[#forgiven][2] == meta.horizon
  if has_paused and goes_on then
    forgiven[#forgiven][2] = wall
  elseif has_paused then
    forgiven[#forgiven + 1] = {meta.horizon, wall}
  end
  if #forgiven > PAUSES_KEPT then table.remove(forgiven, 1) end
  return forgiven, has_paused and not goes_on
end

local steps = {}
