-- The steps of a map that only read. This follows map.lua.

local function rows(keys, is_bare)
  local found, is_whole = {}, step ~= 'get'
  if not exists then return '' end
  local deadlines, seen = many('ZMSCORE', DUE, keys), many('HMGET', SEEN, keys)
  local values = is_bare and {} or many('HMGET', VALUES, keys)
  for i, key in ipairs(keys) do
    if deadlines[i] then
      is_whole = is_whole or not (seen[i] and values[i]) and meta.shape == shape()
      if not (is_whole or seen[i] and values[i]) then return '' end
      found[#found + 1] = concat({key, deadlines[i], match(seen[i], '(%d+)$', -13), values[i] or ''}, '\t')
    end
  end
  return concat(found, '\n')
end

local function entries(command, from, to, count, bytes)
  local found = {}
  while exists and #found < count and bytes > 0 do
    local entry = call(command, LOG, from, to, 'COUNT', 1)[1]
    if not entry then break end
    local text = entry[2][6] or ''
    found[#found + 1] = {entry[2][2] or 0, match(entry[1], '%d+'), entry[2][4] or 0, text}
    from, bytes = '(' .. entry[1], bytes - #text
  end
  return found
end

-- TAGS holds "tag key" for each key that has one, so a tag's keys are one range of it.
local function tag_counts()
  local counts, from = {}, '-'
  while true do
    local tag = match(call('ZRANGEBYLEX', TAGS, from, '+', 'LIMIT', 0, 1)[1] or '', '%S+')
    if not tag then return counts end
    from = '(' .. tag .. '!'
    counts[#counts + 1] = {tag, call('ZLEXCOUNT', TAGS, '(' .. tag .. ' ', from)}
  end
end

function steps.tagged(tag, after, limit)
  return exists and call('ZRANGEBYLEX', TAGS, '(' .. tag .. ' ' .. after, '(' .. tag .. '!', 'LIMIT', 0, limit) or {}
end

function steps.look(keys, removed)
  local stamps = exists and many('ZMSCORE', REMOVALS, split(removed)) or {}
  for i = 1, #stamps do stamps[i] = stamps[i] or '' end
  return {now, wall, clock_us, forgiven, rounding, rows(split(keys)), concat(stamps, ' ')}
end

function steps.summary()
  if not exists then return {} end
  load({'last', 'total', 'joins', 'timeouts', 'removals'})
  local live = call('ZCOUNT', DUE, int(least_live), '+inf')
  return {meta.kind, meta.pauses, wall, now, meta.last, meta.total, live,
    meta.joins, meta.timeouts, meta.removals, resumed.stalls or meta.stalls, clock_us, tag_counts(),
    call('ZCARD', DUE) - live, stops_at, is_pausing}
end

function steps.get(keys) return format('%d %d ', now, wall) .. rows(split(keys)) end

function steps.scan(position, limit, values)
  local page, keys = call('HSCAN', SEEN, position, 'COUNT', limit), {}
  for i = 1, #page[2], 2 do keys[#keys + 1] = page[2][i] end
  return {now, rows(keys, values == '0'), page[1]}
end

function steps.values(position)
  local page = exists and call('HSCAN', VALUES, position, 'COUNT', BATCH) or {'0', {}}
  return {concat(page[2], '\n'), page[1]}
end

function steps.by_deadline(start, finish, skip, limit)
  return rows(call('ZRANGEBYSCORE', DUE, start, '(' .. finish, 'LIMIT', skip, limit), true)
end

function steps.log(after)
  if exists then load({'last'}) end
  return {meta.last or wall_us, entries('XRANGE', '(' .. after .. '-0', '+', BATCH, BATCH_BYTES / 8)}
end

function steps.tail(count, last)
  return entries('XREVRANGE', last .. '-0', '-', number(count), BATCH_BYTES / 8)
end

-- One string is the quickest reply to read, and `get` is all that needs to be quick.
local answer = steps[step](unpack(ARGV, 5))
return step == 'get' and answer or {'ok', answer, ''}
